"""This machine's own NVIDIA GPUs, as a site of the embedded node.

`survey` chooses the GPUs, `site` describes them, `engines` installs what serves on them, and `demo`
decides whether the demo can use them.
"""
