"""Old names, until the files that use them have moved on."""

import functools
from typing import Any

from depinplace.runtime.autograd import modes
from depinplace.runtime.autograd.engine import backward as backward
from depinplace.runtime.autograd.engine import current_node as current_node
from depinplace.runtime.autograd.graph import next_sequence_number as next_sequence_number
from depinplace.runtime.autograd.graph import sequence_number as sequence_number
from depinplace.runtime.autograd.modes import deterministic as deterministic
from depinplace.runtime.autograd.modes import force_eager as force_eager
from depinplace.runtime.autograd.modes import no_torch_function as no_torch_function
from depinplace.runtime.autograd.modes import unobserved as unobserved
from depinplace.runtime.autograd.tensors import NO_STORAGE as NO_STORAGE
from depinplace.runtime.autograd.tensors import grad_of as grad_of
from depinplace.runtime.autograd.tensors import is_wrapper as is_wrapper
from depinplace.runtime.autograd.tensors import local_part as local_part
from depinplace.runtime.autograd.tensors import storage_key as storage_key
from depinplace.runtime.autograd.transforms import is_transformed as is_transformed

KEY_SET = modes._KEY_SET
exclude_keys: Any = functools.partial(modes.without_kernels.func)
