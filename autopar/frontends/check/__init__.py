"""Train a model on real ranks and in one process, side by side, and name the first tensor that differs."""

from autopar.frontends.check.differences import MismatchError
from autopar.frontends.check.train import BuildModel, CheckResult, check_here, without_dropout

__all__ = ["BuildModel", "CheckResult", "MismatchError", "check_here", "without_dropout"]
