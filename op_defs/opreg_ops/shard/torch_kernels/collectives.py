"""The shard collectives on torch tensors, which travel through host memory."""

from opreg_ops._common.torch_host import run_on_host
from opreg_ops.shard.references import collectives

all_gather = run_on_host(collectives.all_gather)
all_reduce = run_on_host(collectives.all_reduce)
all_slice = run_on_host(collectives.all_slice)
all_to_all = run_on_host(collectives.all_to_all)
broadcast = run_on_host(collectives.broadcast)
gather = run_on_host(collectives.gather)
recv = run_on_host(collectives.recv)
reduce = run_on_host(collectives.reduce)
reduce_scatter = run_on_host(collectives.reduce_scatter)
scatter = run_on_host(collectives.scatter)
send = run_on_host(collectives.send)
shift = run_on_host(collectives.shift)
