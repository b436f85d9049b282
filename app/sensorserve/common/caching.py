"""A cached property for work that may take long."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Takes no lock. Python 3.11's has one for all instances, so each waits for the others."""

        def __get__(self, instance, owner=None):
            """Returns the value, and keeps it in the instance."""
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
