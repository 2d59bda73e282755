# FSDP within each of 8 machines, so only gradients cross between them.
mesh: {replica: 8, shard: 8}
batch: [replica, shard]
zero: {stage: 3, over: [shard]}
