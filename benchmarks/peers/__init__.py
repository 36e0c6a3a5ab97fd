"""Other trainers, run on the workload that a raytrainer config describes.

`python -m benchmarks.peers.NAME CONFIG EPOCH_COUNT` prints throughput and peak memory as JSON.
"""
