"""Generates src/flopcast/models/tables/types.toml from the installed `transformers`.

    python scripts/model_tables                   every type
    python scripts/model_tables qwen3 llava       only these; the other tables stay
    python scripts/model_tables --towers          the weights of vision and audio towers, in tower_weights.toml
    python scripts/model_tables --check --seed 7  holds the tables against other random configs, and writes nothing

Each language model is imported at random sizes and switches, and each field gets the shortest expression that fits
them all. A type that fails gets no table, and the reason is printed. rules.toml holds what cannot be derived.
"""

import argparse
import gc
import shelve
import sys
import tomllib
import traceback
import warnings
from pathlib import Path

import transformers
from fitting import BATCH, check, fitted_table
from sampling import Sampler
from towers import write_towers
from transformers.models.auto import modeling_auto
from wrappers import text_config_of, wrapper_table
from writing import pruned, write

from flopcast.base.bundled import Table
from flopcast.io.files import cache_folder
from flopcast.models.tables.catalog import dotted, table_of, tables_in

RULES = tomllib.loads(Path(__file__).with_name("rules.toml").read_text(encoding="utf-8"))
LEFT_OUT = {name for names in RULES.pop("left_out").values() for name in names.split()} | {*tables_in("written")}


def rules_of(model_type: str) -> Table:
    return {path: each for names, rules in RULES.items() if model_type in names.split() for path, each in dotted(rules)}


def all_types() -> list[str]:
    names = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    names -= LEFT_OUT
    names |= {found[1] for name in names if (found := text_config_of(name))}
    return sorted((names | {name for names in RULES for name in names.split()}) - LEFT_OUT)


def table_for(model_type: str, store: shelve.Shelf, options: argparse.Namespace) -> Table:
    """Raises LookupError if no table fits, or under --check if the present one does not."""
    rules = rules_of(model_type)
    if "like" in rules:
        return rules
    if found := text_config_of(model_type):
        return wrapper_table(model_type, *found) | rules
    sampler = Sampler(model_type, rules, store)
    samples = sampler.first_samples()
    for setting, problem in sampler.banned.items() if options.verbose else ():
        print(f"  {model_type} cannot have {setting}: {problem}")
    if not options.check:
        return fitted_table(sampler, samples)
    check(table_of(model_type), sampler.random_samples(f"check {options.seed}", BATCH))
    return table_of(model_type)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--seed", type=int, default=1, help="of the configs for --check")
    parser.add_argument("--fresh", action="store_true", help="import each config again, after a change to the import")
    parser.add_argument("--verbose", action="store_true", help="print the settings that are refused, and why")
    parser.add_argument("--towers", action="store_true", help="write tower_weights.toml instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if options.towers:
        return 1 if write_towers(options.types) else 0
    folder = cache_folder() / f"model-tables-{transformers.__version__}"
    folder.mkdir(parents=True, exist_ok=True)

    made: dict[str, Table] = {}
    for name in options.types or (tables_in("types") if options.check else all_types()):
        gc.freeze()  # or else each collection walks all of torch and transformers
        with shelve.open(folder / name, "n" if options.fresh else "c") as store:
            try:
                made[name] = table_for(name, store, options)
            except Exception as error:
                print(f"{name}: {error if type(error) is LookupError else traceback.format_exc(-3)}", flush=True)
                made[name] = {}
    failed = sum(table == {} for table in made.values())
    print(f"{len(made) - failed} of {len(made)} types are right.")
    if not options.check:
        kept = {name: pruned(table_of(name, "types")) for name in tables_in("types").keys() - LEFT_OUT}
        tables = kept | made if options.types else dict(made)
        tables |= {name: tables.get(rules["like"], {}) for name, rules in RULES.items() if "like" in rules}
        header = Path(__file__).with_name("header.txt").read_text(encoding="utf-8")
        write({name: table for name, table in tables.items() if table}, "types", header)
    return 1 if failed else 0


sys.exit(main())
