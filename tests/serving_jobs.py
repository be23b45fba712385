"""Serving jobs for the tests."""


def serving(model="llama-3.1-8b", plan=None, gpu="h100-sxm", software="vllm", system=None, **serve):
    lengths = {} if "trace" in serve else {"input_len": 1024, "output_len": 128}
    return {
        "model": model,
        "system": {"gpu": gpu, **(system or {})},
        "software": software,
        "serve": lengths | serve,
        "plan": plan or {},
    }
