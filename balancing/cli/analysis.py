"""`effect`, `weights` and `reweight`: read the files, call the library and output the result."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from balancing import estimation
from balancing.cli import display, options
from balancing.cli.cells.columns import Role
from balancing.cli.files.output_paths import check_output_paths
from balancing.cli.files.writing import WeightsFile
from balancing.cli.inputs import InputFile, match_margins, read_margins
from balancing.cli.invocation import Invocation
from balancing.cli.methods import make_method
from balancing.cli.summary import summarize_result
from balancing.errors import InputError
from balancing.estimation import Estimate, Fit
from balancing.utils.progress import track_stage

# The file whose rows are weighted, and the keyword arguments for the library.
type LoadedInputs = tuple[InputFile, dict[str, Any]]


@dataclass(frozen=True)
class Analysis:
    """The options that the three subcommands share, and the steps that they run."""

    covariate_options: options.CovariateOptions
    grouping: options.GroupingOptions
    method_options: options.MethodOptions
    read_options: options.ReadOptions
    output_options: options.OutputOptions
    invocation: Invocation

    def compare_groups(
        self,
        path: Path,
        groups: options.TreatmentOptions,
        outcome: str | None = None,
        interval: options.IntervalOptions | None = None,
        contrast: str = "difference",
    ) -> None:
        """Run `estimate_effect`, or `balance` if `outcome` is None."""

        def load_inputs() -> LoadedInputs:
            data = self._read_source(path, [groups.treatment, groups.sample_weight, outcome])
            data.add_covariates(covariates := data.parse_covariates())
            treatment = str(data.add_column(groups.treatment, Role.GROUP))
            arguments = {
                "covariates": covariates,
                "treatment": treatment,
                "treated": data.find_level(treatment, groups.treated),
                "control": data.find_level(treatment, groups.control),
                "estimand": groups.estimand,
                "sample_weight": data.add_column(groups.sample_weight, Role.NUMBER),
                **self._add_shared_columns(data, outcome),
            }
            return data, arguments | {"data": data.frame}

        estimator = estimation.balance if outcome is None else estimation.estimate_effect
        self._run_estimator(estimator, [path], load_inputs, interval, contrast=contrast)

    def reweight_sample(
        self,
        source_path: Path,
        target_path: Path,
        target_sheet: str | None,
        weight_columns: tuple[str | None, str | None],
        outcome: str | None,
        interval: options.IntervalOptions | None,
    ) -> None:
        """Run `estimate_mean`, or `reweight` if `outcome` is None."""
        source_weights, target_weights = weight_columns
        covariate_options = self.covariate_options

        def load_with_margins() -> LoadedInputs:
            margins = read_margins(target_path, self.read_options.encoding)
            source = self._read_source(source_path, [*margins, source_weights, outcome])
            covariates = source.parse_covariates() if covariate_options.covariates else [*margins]
            target = match_margins(source, margins, covariates, target_path)
            arguments = add_source_columns(source)
            return source, arguments | {"target": target, "target_weights": target_weights}

        def load_with_table() -> LoadedInputs:
            source = self._read_source(source_path, [source_weights, outcome])
            source.add_covariates(covariates := source.parse_covariates())
            arguments = add_source_columns(source)
            cluster, by = arguments["cluster"], arguments["by"]
            names = [target_weights, cluster, by]
            read_options = replace(self.read_options, sheet=target_sheet)
            target = InputFile(target_path, covariate_options, names, read_options)
            target.add_covariates(covariates)
            target.add_column(by, Role.GROUP)
            target.add_column(cluster if target.has_column(cluster) else None, Role.CODE)
            arguments["target_weights"] = target.add_column(target_weights, Role.NUMBER)
            source.check_level_spellings(target)
            return source, arguments | {"target": target.frame, "covariates": covariates}

        def add_source_columns(source: InputFile) -> dict[str, Any]:
            weights = source.add_column(source_weights, Role.NUMBER)
            arguments = self._add_shared_columns(source, outcome)
            return arguments | {"source_weights": weights, "source": source.frame}

        load = load_with_margins if target_path.suffix.lower() == ".json" else load_with_table
        estimator = estimation.reweight if outcome is None else estimation.estimate_mean
        interval = None if outcome is None else interval
        self._run_estimator(estimator, [source_path, target_path], load, interval)

    def _read_source(self, path: Path, names: list[str | None]) -> InputFile:
        names = [*names, self.grouping.cluster, self.grouping.by]
        load_all = self.output_options.output is not None
        return InputFile(path, self.covariate_options, names, self.read_options, load_all)

    def _add_shared_columns(self, source: InputFile, outcome: str | None) -> dict[str, Any]:
        """Add `by`, `cluster` and `outcome` to `source`, and return the library's arguments."""
        arguments = {
            "by": source.add_column(self.grouping.by, Role.GROUP),
            "cluster": source.add_column(self.grouping.cluster, Role.CODE),
            "missing": self.covariate_options.missing,
        }
        if outcome is not None:
            arguments["outcome"] = source.add_column(outcome, Role.NUMBER)
        source.check_categorical_columns()
        return arguments

    def _run_estimator(
        self,
        estimator: Callable[..., Fit | Estimate],
        input_paths: list[Path],
        load_inputs: Callable[[], LoadedInputs],
        interval: options.IntervalOptions | None,
        **inference: Any,
    ) -> None:
        """Validate the outputs, then load, estimate, write and print.

        `inference` holds further keyword arguments for `estimator`, used only with an `interval`.
        """
        outputs, method = self.output_options, make_method(self.method_options)
        check_output_paths({"--output": outputs.output, "--report": outputs.report}, input_paths)
        if outputs.report and outputs.report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--report {outputs.report} must end in .html.")
        with track_stage("balancing", outputs.progress):
            source, arguments = load_inputs()
            weights_file = outputs.output and WeightsFile(
                outputs.output, source.table, outputs.weights_column, self.read_options
            )
            del source  # Frees the unparsed table before the solve, unless it is to be written.
            if interval is not None:
                inference |= {"level": interval.level, "population": interval.population}
                arguments |= inference | {"seed": self.method_options.seed}
            with track_stage("finding weights"):
                result = estimator(**arguments, method=method)
            fit = result.fit if isinstance(result, Estimate) else result
            if interval is not None and interval.fixed_weights:
                result = fit.estimate(arguments["outcome"], **inference, fixed_weights=True)
            summary = summarize_result(result, arguments, self.method_options.method, outputs)
            if weights_file:
                with track_stage("writing the weights"):
                    weights_file.write_weights(np.asarray(fit.weights, np.float64))
            if outputs.report:
                command = shlex.join(["balancing", *self.invocation.arguments])
                with track_stage("writing the report"):
                    result.report(outputs.report, command=command)
        if outputs.json:
            display.print_json(summary)
        else:
            notes = map(self.invocation.render_message, summary["notes"])
            display.print_analysis(summary, fit._describe_weights(), notes)
