"""Registers TensorferryConnector with vLLM-Omni. The package's entry points call these functions."""

from __future__ import annotations

import sys
from typing import Any

__all__ = ["register", "register_if_imported"]

_NAME = "TensorferryConnector"


def register() -> None:
    """Makes the connector's name known to vLLM-Omni's factory. A second call does nothing."""
    from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory

    if _NAME not in OmniConnectorFactory.list_registered_connectors():
        OmniConnectorFactory.register_connector(_NAME, _create)


def register_if_imported() -> None:
    """Is for vLLM's plug-ins, which are the only ones that a scheduler in a process of its own loads."""
    if "vllm_omni" in sys.modules:
        register()


def _create(config: dict[str, Any]) -> Any:
    # This import is late, so that it cannot fail a deployment that uses another connector.
    from ._connector import TensorferryConnector

    return TensorferryConnector(config)
