"""What a linear network's geodesic says, in plain words."""

from stretchmap_core.kinds.linear_network_geodesic.spec import LinearNetworkGeodesicResult, Trajectory


def linear_network_findings(result: LinearNetworkGeodesicResult) -> list[str]:
    """Return sentences on the path's length, how it was found, and whether uploaded ends are balanced."""
    which = "The shortest path" if result.proven_shortest else "The shortest path found"
    ends, network = (
        f"the two {result.size} x {result.size} matrices",
        f"a balanced linear network of depth {result.depth}",
    )
    findings = [
        f"No path of invertible matrices joins {ends}. To get from one to the other at all, the weights of {network} "
        f"must move at least {result.lower_bound:.6g}."
    ]
    if result.length is not None:
        length = f"{which} between {ends} has length {result.length:.6g}."
        findings = [f"{length} That is how far the weights of {network} move along it.", _method(result)]
    if result.trajectory:
        findings.insert(1, _about_run(result.trajectory))
    for name, model in {"start": result.start_model, "end": result.end_model}.items():
        if model:
            state = "balanced" if model.balanced else "not balanced"
            findings.append(
                f"The {name} model has depth {model.depth} and is {state} (imbalance {model.imbalance:.2g})."
            )
    if line := result.weight_line:
        verb = "stays" if line.stays_balanced else "does not stay"
        findings.append(
            f"The straight line between the two models' weights has length {line.length:.6g} and {verb} balanced "
            f"(largest imbalance {line.max_imbalance:.2g})."
        )
    return findings


def _about_run(run: Trajectory) -> str:
    measured = sum(each is not None for each in run.steps)
    steps = (
        f"{len(run.steps)} steps"
        if run.length is not None
        else f"the {measured} of its {len(run.steps)} steps that have a length"
    )
    excess = "" if run.excess is None else f", which is {run.excess:.4g} times as far as the shortest path"
    weights = "" if run.weight_length is None else f" Its own weights moved {run.weight_length:.6g}."
    return f"In {steps}, the training run went {run.measured_length:.6g}{excess}.{weights}"


def _method(result: LinearNetworkGeodesicResult) -> str:
    bound = f"No path is shorter than {result.lower_bound:.6g}."
    if result.depth == 1:
        return "With one layer the metric is Euclidean, and the path is the straight line."
    if result.method == "closed_form":
        formula = "The ends share their singular vectors, so the path has a closed form: only the singular values move."
        return formula if result.proven_shortest else f"{formula} A search found no shorter, rotating path. {bound}"
    found = "It was found numerically" + ("" if result.converged else ", and the solver did not converge")
    if result.closed_form_length is not None:
        found += f". It rotates, and is shorter than the closed-form geodesic ({result.closed_form_length:.6g})"
    return f"{found}. It is not proven to be the shortest. {bound}"
