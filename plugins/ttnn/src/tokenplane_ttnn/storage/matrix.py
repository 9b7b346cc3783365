"""Weights."""

from tokenplane import Array
from tokenplane_ttnn.sdk import NotWarm, Tensor
from tokenplane_ttnn.storage.resident import Resident


class Matrix(Resident):
    """A weight, as [1, matrices, inputs, outputs]. It is one matrix, or one for each expert or head."""

    def stacked(self, count: int) -> Tensor:
        """The weight as `count` matrices. Its spec does not give that number, so its first kernel does."""
        if self.format.shape[1] != count:
            self._restack(count)
        return self.tensor

    def _restack(self, count: int) -> None:
        """Lay the weight out anew, through the host. It is unchanged if there is no room for the new tensor."""
        if self._chip.capturing:
            raise NotWarm(f"{self.spec} is not laid out as {count} matrices yet")
        outputs, inputs = self.spec.shape
        format = self.format._replace(shape=(1, count, inputs, outputs // count))
        tensor = self._chip.allocate(format, self._home_memory)
        data, was_moved_to_l1 = self._download(), self._home is not None
        self.format, self.tensor, self.memory, self._home = format, tensor, self._home_memory, None
        self._upload(data)
        if was_moved_to_l1:
            self.enter_l1()

    def _upload(self, data: Array) -> None:
        _, count, inputs, outputs = self.format.shape
        super()._upload(data.reshape(count, outputs, inputs).swapaxes(1, 2))

    def _download(self) -> Array:
        return self._chip.download(self.tensor, self.format).swapaxes(2, 3).reshape(self.spec.shape)
