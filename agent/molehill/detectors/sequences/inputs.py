"""Sequence inputs. With baseline features, a sample also has `past`: the `day+past` row of its hour."""

from collections.abc import Callable

from molehill.detectors.daily_features import DAY_AND_PAST
from molehill.detectors.inputs import Arrays, InputSpec, Samples
from molehill.detectors.sequences import events, graphs, sessions
from molehill.detectors.sequences.context import SequenceContext, Sequences
from molehill.signals.catalog import SIGNALS
from molehill.signals.compute import Signals
from molehill.storage.derived_store import DerivedReader

SIGNAL_NAMES = list(SIGNALS)


def build_sequence_input(
    build_sequences: Callable[[SequenceContext], Sequences],
    mask_signals: Callable[[Arrays, set[str]], Arrays],
    lookback_days: int,
) -> InputSpec:
    return InputSpec(
        lambda derived_store, signals: Samples(*build_sequences(SequenceContext.load(derived_store, signals.hours))),
        lambda arrays, signal_indices: mask_signals(arrays, {SIGNAL_NAMES[column] for column in signal_indices}),
        lookback_days,
    )


def add_baseline_features(input_spec: InputSpec) -> InputSpec:
    def build_samples(derived_store: DerivedReader, signals: Signals) -> Samples:
        sequences = input_spec.build_samples(derived_store, signals)
        daily = DAY_AND_PAST.build_samples(derived_store, signals)
        return Samples(
            sequences.rows,
            lambda indices: (
                sequences.build_batch(indices) | {"past": daily.build_batch(sequences.rows[indices])["input"]}
            ),
        )

    def mask_signals(arrays: Arrays, signal_indices: list[int]) -> Arrays:
        return input_spec.mask_signals(arrays, signal_indices) | {
            "past": DAY_AND_PAST.mask_signals({"input": arrays["past"]}, signal_indices)["input"]
        }

    return InputSpec(build_samples, mask_signals, input_spec.lookback_days)


SESSIONS = build_sequence_input(sessions.build_session_sequences, sessions.mask_session_signals, lookback_days=4)
GRAPHS = build_sequence_input(graphs.build_graph_sequences, graphs.mask_graph_signals, lookback_days=7)
EVENTS = build_sequence_input(events.build_event_sequences, events.mask_event_signals, lookback_days=6)
SESSIONS_AND_PAST, GRAPHS_AND_PAST, EVENTS_AND_PAST = map(add_baseline_features, (SESSIONS, GRAPHS, EVENTS))
