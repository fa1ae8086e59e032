"""shard.update_halo on torch tensors, which travel through host memory."""

from opreg_ops._common.torch_host import run_on_host
from opreg_ops.shard.references import halos

update_halo = run_on_host(halos.update_halo)
