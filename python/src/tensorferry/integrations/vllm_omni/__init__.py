"""Registers TensorferryConnector with vLLM-Omni. The package's entry points call these functions."""

from __future__ import annotations

import sys

__all__ = ["register", "register_if_imported"]

_NAME = "TensorferryConnector"


def register() -> None:
    """Makes the connector's name known to vLLM-Omni's factory. A second call does nothing."""
    from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory

    from ._connector import TensorferryConnector

    if _NAME not in OmniConnectorFactory.list_registered_connectors():
        OmniConnectorFactory.register_connector(_NAME, TensorferryConnector)


def register_if_imported() -> None:
    """Is for vLLM's plug-ins, which are the only ones that a scheduler in a process of its own loads."""
    if "vllm_omni" in sys.modules:
        register()
