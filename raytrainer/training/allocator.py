"""Memory settings for workers that train on the CPU, which must be set before they start."""

ALLOCATOR_ENVIRONMENT = {
    # Freed tensors stay in the heap, on huge pages, instead of being faulted in again at each step.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1"
    ":glibc.malloc.trim_threshold=4000000000",
    # Enough oneDNN kernels for one microbatch's shapes. The default of 1,024 fragments the heap.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "1",
}
