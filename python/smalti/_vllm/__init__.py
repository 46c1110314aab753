"""The plug-in through which vLLM runs a quantised folder. See docs/serving.md.

Only `config` and `layers` import vLLM, and vLLM alone imports them.
"""
