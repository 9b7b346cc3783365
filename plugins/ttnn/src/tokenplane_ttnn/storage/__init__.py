"""How each kind of buffer is held. An instance of one of these classes is a buffer's handle."""

from tokenplane_ttnn.storage.base import Storage
from tokenplane_ttnn.storage.host import ROW, VERBATIM, Form, Mirrored, OnHost
from tokenplane_ttnn.storage.joint_result import JointResult
from tokenplane_ttnn.storage.matrix import Matrix, join
from tokenplane_ttnn.storage.pages import Pages
from tokenplane_ttnn.storage.resident import Resident
from tokenplane_ttnn.storage.rows import Rows

__all__ = [
    "ROW",
    "VERBATIM",
    "Form",
    "JointResult",
    "Matrix",
    "Mirrored",
    "OnHost",
    "Pages",
    "Resident",
    "Rows",
    "Storage",
    "join",
]
