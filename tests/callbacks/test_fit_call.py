import keras
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_snapshot.callbacks.planning import FitCall
from tests.helpers import drive, odometer


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@settings(max_examples=12)
@given(data=st.integers(1, 9), steps=st.none() | st.integers(1, 9), group=st.integers(1, 4))
def test_stops_are_where_keras_calls_back(data, steps, group):
    model = odometer(steps_per_execution=group)
    counts = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: counts.append(
            int(watch.model.optimizer.iterations.numpy())
        )
    )
    drive(model, data, 4, watch, steps_per_epoch=steps)

    fit = FitCall(0, 4, 0, steps or data, data, group, 1)
    assert fit.last_step == counts[-1]
    assert [step for step in range(1, counts[-1] + 1) if fit.stops_at(step)] == counts


@settings(max_examples=300)
@given(
    first=st.integers(0, 9),
    data=st.integers(1, 20),
    group=st.integers(1, 8),
    accumulation=st.integers(1, 4),
    count=st.integers(1, 6),
)
def test_nearest_stops_are_distinct_stops_that_end_with_the_fit(
    first, data, group, accumulation, count
):
    fit = FitCall(0, 3, first, data, data, group, accumulation)
    start, total = fit.first_step, fit.last_step - fit.first_step
    if total < count:
        return
    stops = fit.nearest_stops([start + round(total * (i + 1) / count) for i in range(count)])
    available = {fit.step_after(n) for n in range(fit.executions + 1)} - {start}
    if len(available) < count:
        assert stops is None
    else:
        assert stops == sorted(set(stops) & available)
        assert (len(stops), stops[-1]) == (count, fit.last_step)
