# The sizes of the gate and of its data, which the stub maps together.
    .set CODE_BYTES, 0x8000
    .set DISTANCE_BITS, 10
    .set DISTANCES, 1 << DISTANCE_BITS
    .set SHARD_BITS, 8
    .set SHARDS, 1 << SHARD_BITS
    .set BUCKET_BITS, 14
    .set BUCKETS, 1 << BUCKET_BITS
    .set TOTAL_BYTES, CODE_BYTES + 8 * DISTANCES + 64 * SHARDS + 64 + BUCKETS + 64 * BUCKETS
