"""The figures of a trained ensemble."""

import keras_snapshot as ks

SINGLE_MODEL_VIEWS = 5


def judge(ensemble, data, views, verbose):
    """The figures of the ensemble and of its members on `data`, and with `views` if they apply."""

    def report(model):
        return ks.report(model, **data.for_judging(250), verbose="auto" if verbose else 0).to_dict()

    found, count = report(ensemble), len(ensemble.members)
    figures = {**_scores(found["ensemble"]), "members": [*map(_scores, found["members"])]}
    if count > 1:
        rows = found["correlation"]
        figures["correlation"] = [[value and round(value, 4) for value in row] for row in rows]
    if views:
        viewers = list(ensemble.members) * (SINGLE_MODEL_VIEWS if count == 1 else 1)
        viewed = ks.SnapshotEnsemble(
            viewers,
            member_weights=ensemble.member_weights if count > 1 else None,
            views=ks.ImageView.spread(len(viewers)),
        ).derive(temperatures={"label": ensemble.temperature})
        figures["with_views"] = _scores(report(viewed)["ensemble"])
    return figures


def _scores(row):
    return {"error": round(100 * row["error"], 4), "log_loss": round(row["log_loss"], 5)}
