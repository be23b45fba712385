"""What a result looks like: the words of its page, and its charts as Vega-Lite."""
