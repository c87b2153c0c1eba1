"""DeepLIFT on the operations that torch dispatches, so that it needs nothing from the model's code.

`tracing` records one pass on the inputs and one on the baselines, as `values`. `pairing` joins the
two into one graph of `pairs`, on the way `lowering` composite operations to a few primitive ones.
`rescale` or `revealcancel` then carries multipliers from the output back to the inputs, and
`checking` refuses values that do not add up.
"""
