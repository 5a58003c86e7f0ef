# The default with --weights that were trained on this data. The rest of the recipe is that of
# their run, at a tenth of its rate. What it reaches is in docs/results.md.
epochs: 10
warmup: 0.1
schedule: cosine
