# The training split of WikiText-2 (raw), from the Hub.
source: wikitext2
