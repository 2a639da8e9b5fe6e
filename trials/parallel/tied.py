"""The embedding that the first and the last stage each hold a copy of."""

from torch import Tensor, nn

from trials.parallel.grid import Axis


class TiedCopy(nn.Module):
    """Keeps this end's gradient away from DeepSpeed until the two ends have summed theirs.

    DeepSpeed reduces and partitions a gradient inside backward, too early to add the other
    end's. So the layer computes with an alias of the weight, which DeepSpeed does not know.
    """

    def __init__(self, layer: nn.Module, ends: Axis) -> None:
        super().__init__()
        assert isinstance(layer.weight, nn.Parameter)
        self.weight = layer.weight
        del layer.weight
        self._layer_attributes = vars(layer)
        self._ends = ends
        # DeepSpeed's mark for a copy that the gradient norm leaves out.
        vars(self.weight)["ds_pipe_replicated"] = ends.index > 0

    def begin_step(self) -> None:
        # A new alias each step, because ZeRO may have moved the weight's storage.
        self._layer_attributes["weight"] = self.weight.detach().requires_grad_()

    def summed_gradient(self) -> Tensor:
        """The step's gradient from both ends. Both must call this."""
        alias = self._layer_attributes.pop("weight")
        return self._ends.sum_(alias.grad)
