# Separate prefill and decode pools, with speculative decoding: flopcast run examples/serve-pools.yaml
model: deepseek-v3
system: {gpu: b200}
software: trtllm
serve: {input_len: 4k, output_len: 1k, rate: 12, weights: nvfp4, kv_cache: fp8, draft_tokens: 2, draft_acceptance: 0.8}
plan: {tp: 8, ep: 8, attention_dp: true, prefill: {dp: 2, tp: 4, ep: 4}}
