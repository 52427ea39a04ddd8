"""Any benchmark's result as tables and sentences."""

from rich.table import Table
from rich.text import Text

from gradwire.report.allreduce import render_allreduce
from gradwire.report.matmul import render_matmul
from gradwire.report.train import render_train
from gradwire.report.transfer import render_transfer
from gradwire.results.schema import Result

_RENDERERS = {
    "allreduce": render_allreduce,
    "transfer": render_transfer,
    "matmul": render_matmul,
    "train": render_train,
}


def render(result: Result) -> list[Text | Table]:
    return _RENDERERS[result.measurements[0].benchmark](result)
