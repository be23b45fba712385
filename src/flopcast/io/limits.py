"""Limits on the size of a user's file, well above real use. Each is checked before the work that it bounds."""

MAX_FILE_BYTES = 64 * 2**20
MAX_STREAM_BYTES = 4 * 2**30  # a log or a trace, unzipped, which is read piece by piece
MAX_GZIP_RATIO = 200  # beyond the first few MiB; real logs and traces shrink about 20 times
MAX_TRACE_EVENTS = 20_000_000
MAX_HANDWRITTEN_BYTES = 2**20  # YAML and TOML, which are read at about a megabyte a second
MAX_NESTING = 64
MAX_YAML_VALUES = 100_000  # with each alias counted as all that it stands for
YAML_VALUE_CHARS = 100  # a longer string counts as several values
MAX_JSON_BRACKETS = 4_000_000  # lists and objects in a file; an empty one takes 64 bytes of memory for 3 of text
MAX_JSON_VALUES = 1_000_000  # in one document; each line of JSON Lines is one
MAX_NAME_LENGTH = 10_000
MAX_LIST_ITEMS = 100_000  # in one field
MAX_DOCUMENTS = 100_000  # jobs or measured runs
MAX_ROWS = 2_000_000  # of a table, or of JSON Lines
MAX_TOKENS = 2**26  # of one example or request
MAX_COLUMNS = 1000
MAX_CELLS = 12_000_000

TOO_DEEP = f"nested too deeply: the limit is {MAX_NESTING} levels; flatten it"
