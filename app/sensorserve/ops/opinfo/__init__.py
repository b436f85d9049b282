"""The op table: each op's reference and sample inputs, for its checks and benchmarks."""
