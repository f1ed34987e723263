"""This machine's own NVIDIA GPUs, as a site of the embedded node.

`survey` chooses the GPUs, and `engines` installs what serves on them. `site` describes them as a
site, and decides whether the demo can use it.
"""
