"""What vLLM lacks for expert parallelism on a CPU: two collectives, and heeding a share."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


class Nothing:
    """Naming it makes each worker import this module."""


def own_rows(communicator, sizes):
    first = sum(sizes[: communicator.rank_in_group])
    return slice(first, first + sizes[communicator.rank_in_group])


def all_gatherv(self, tensors, dim, sizes):
    wholes = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]) for tensor in tensors]
    for whole, tensor in zip(wholes, tensors, strict=True):
        whole[own_rows(self, sizes)] = tensor
        dist.all_reduce(whole, group=self.device_group)
    return wholes


def reduce_scatterv(self, tensor, dim, sizes):
    dist.all_reduce(total := tensor.clone(), group=self.device_group)
    return total[own_rows(self, sizes)]


def apply(self, *, topk_ids, topk_weights, expert_map, **rest):
    local = expert_map[topk_ids]
    weights = torch.where(local < 0, 0, topk_weights)
    stock(self, topk_ids=local.clamp(min=0), topk_weights=weights, expert_map=None, **rest)


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
stock, CPUUnquantizedExperts.apply = CPUUnquantizedExperts.apply, apply
