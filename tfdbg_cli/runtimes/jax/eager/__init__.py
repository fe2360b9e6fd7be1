"""Follows JAX code that runs op by op. Start at `tracer`, which divides it into runs; `ops` adds each op to a run."""
