"""The report as one self-contained HTML page, with no scripts or requests and all text escaped."""

from functools import cache

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from balancing.report import figures, formatting
from balancing.report.contents import ReportContents
from balancing.report.plots import select_worst_covariates
from balancing.report.svg import render_svg

_MAX_BALANCE_ROWS = 600


def render_report(contents: ReportContents) -> str:
    balance, smd_columns = contents.balance, ["smd_after", "smd_before"]
    absolute_smd, largest_smd = balance[smd_columns].abs(), contents.largest_smd
    # Sort by decreasing imbalance, so that truncation drops the best balanced rows.
    sort_keys = absolute_smd.round(3).reset_index(drop=True)
    order = sort_keys.sort_values(smd_columns, ascending=False, kind="stable").index
    plotted_covariates = select_worst_covariates(largest_smd).index
    return _load_template().render(
        **vars(contents),
        max_smd=largest_smd.max(),
        balance_rows=balance.iloc[order[:_MAX_BALANCE_ROWS]],
        covariate_smd=largest_smd["smd_after"],
        plotted_count=len(plotted_covariates),
        love_plot=_render_love_plot(largest_smd, plotted_covariates),
        render_svg=render_svg,
        figures=figures,
    )


def _render_love_plot(balance: pd.DataFrame, covariates: pd.Index) -> Markup:
    labels = map(formatting.truncate_label, covariates)
    left_margin = 0.25 + 0.08 * max(map(formatting.estimate_text_width, labels))
    height = 1.2 + 0.21 * len(covariates)
    return render_svg(figures.draw_love_plot, balance, "Love plot", height, left_margin)


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("balancing.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=formatting.format_number, fixed=formatting.format_fixed_point)
    environment.filters.update(percent=formatting.format_percent, count="{:,.0f}".format)
    return environment.get_template("report.html")
