description: SmolLM2-135M-Instruct, small enough to serve on one CPU core.
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
engine: llamacpp
# In BF16, as the hub has it, and converted to Q8_0.
weights_mib: 257
gguf_weights_mib: 140
# Keys and values, for 30 layers of 3 heads of 64 numbers, 2 bytes each.
kv_bytes_per_token: 23040
context_tokens: 8192
startup_limit_s: 120
input_tokens: 16
output_tokens: 16
