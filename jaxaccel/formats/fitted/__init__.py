"""The formats that `quantize` makes: one file for each, named as the format is, which defines `FORMAT`."""
