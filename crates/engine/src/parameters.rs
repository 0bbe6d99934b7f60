//! The constants of miss detection, classification and paging, each with its unit and reason.

pub mod detection {
    /// Seconds over which the miss ratio is evaluated and its baseline learned: about the time that a cause must last.
    pub const WINDOW_SECONDS: f64 = 10.0;
    /// Seconds over which it is decided whether an excess is ongoing.
    pub const RECENT_SECONDS: f64 = 2.0;
    /// An excess is ongoing while its recent rate is this share of its sustained rate.
    pub const MIN_ONGOING_SHARE: f64 = 0.3;

    /// Log-likelihood ratio at which an episode opens: captures start and the baselines are frozen.
    pub const EPISODE_START_SCORE: f64 = 5.0;
    /// Log-likelihood ratio from which causes are listed. It exceeds `MAX_SCORE_STEP`, so one burst never suffices.
    pub const ALARM_SCORE: f64 = 8.0;
    pub const MAX_SCORE_STEP: f64 = 6.0;
    /// The cap on the score, which bounds the time from a recovery to the end of the episode to a few seconds.
    pub const MAX_SCORE: f64 = 12.0;
    /// The tested shift, in standard deviations of one second, is within these bounds. The lower one keeps bursty
    /// traffic from opening episodes constantly, and the upper one keeps very regular traffic from being oversensitive.
    pub const MIN_SHIFT_DEVIATIONS: f64 = 2.0;
    pub const MAX_SHIFT_DEVIATIONS: f64 = 6.0;
    /// The tested shift is at most this share of the hits, so that a halved hit ratio is detected in any period.
    pub const MAX_SHIFT_HIT_SHARE: f64 = 0.4;

    /// The miss ratio assumed at least when computing a variance, since a ratio of 0 would have none.
    pub const MIN_VARIANCE_RATIO: f64 = 0.002;
    /// The number of intervals that the overdispersion averages over: five minutes.
    pub const DISPERSION_SAMPLE_COUNT: f64 = 300.0;
    /// One interval counts as at most this many variances, which is 5 standard deviations.
    pub const MAX_DISPERSION_STEP: f64 = 25.0;
    /// Shorter intervals, in seconds, come from early polls, which occur only after a high value.
    pub const MIN_DISPERSION_SECONDS: f64 = 0.5;

    /// The fluctuation of the miss ratio assumed on a node that has had no reads, so that half of the reads alert.
    pub const IDLE_FLUCTUATION: f64 = 0.1;
    /// Time constants, in seconds, of the read rate before an episode, and of the same rate during one.
    pub const READ_RATE_SECONDS: f64 = 30.0;
    pub const EPISODE_READ_RATE_SECONDS: f64 = 1800.0;

    /// The interval in which an episode opens is only partly affected. It is dropped once later intervals hold this
    /// many seconds or reads.
    pub const MIN_LEVEL_SECONDS: f64 = 0.45;
    pub const MIN_LEVEL_READS: f64 = 100.0;
    /// An increase by this factor, beyond sampling noise, within an episode is a new cause, and restarts the evidence.
    pub const STEP_CHANGE_FACTOR: f64 = 1.15;
    pub const STEP_CHANGE_DEVIATIONS: f64 = 4.0;
    /// Seconds for which the baselines stay frozen in an episode that does not exceed the alert threshold. A ramp of
    /// up to this length is not learned.
    pub const MAX_FROZEN_SECONDS: f64 = 600.0;
}

pub mod evidence {
    /// Seconds after a change for which the node is captured continuously.
    pub const CONTINUOUS_CAPTURE_SECONDS: f64 = 2.0;
    /// Seconds between captures, by the age of the change: each row is a maximum age and its interval.
    pub const CAPTURE_INTERVALS_BY_AGE: [(f64, f64); 4] =
        [(CONTINUOUS_CAPTURE_SECONDS, 0.0), (12.0, 1.0), (60.0, 2.5), (f64::INFINITY, 10.0)];
    /// Time constant, in seconds, of a capture's weight in an episode.
    pub const CAPTURE_WEIGHT_SECONDS: f64 = 2.0;
    /// Older captures keep their weight until the evidence holds this many misses, for shares within about 10 points.
    pub const MIN_RETAINED_MISSES: f64 = 120.0;
    /// Captures older than this, in seconds, no longer describe an episode.
    pub const MAX_CAPTURE_AGE_SECONDS: f64 = 30.0;
    /// Fewer captured misses support no classification.
    pub const MIN_CAPTURED_MISSES: f64 = 4.0;
    /// Seconds for which a classification waits for the first capture.
    pub const CAPTURE_TIMEOUT_SECONDS: f64 = 1.4;

    /// The mean age, in seconds, of a captured read when its capture arrives.
    pub const INITIAL_READ_AGE_SECONDS: f64 = 0.15;
    /// Absent keys are probed again each time that their age has grown by this factor.
    pub const RECHECK_GROWTH: f64 = 1.4;
    /// Seconds for which a key must stay absent before a penetration pages. A slower database counts as failed.
    pub const CONFIRMATION_SECONDS: f64 = 7.0;
    /// Seconds for which a key must stay absent before a penetration is listed: this much at least, or the factor
    /// times the prefix's mean refill latency.
    pub const MIN_REFILL_SECONDS: f64 = 0.35;
    pub const REFILL_LATENCY_FACTOR: f64 = 2.5;
    /// The number of fills that a prefix's refill latency averages over.
    pub const LATENCY_SAMPLE_COUNT: f64 = 50.0;

    /// Seconds between captures under normal traffic. More frequent ones have a proportionally lower weight.
    pub const CAPTURE_INTERVAL_SECONDS: f64 = 30.0;
    /// The number of captures that the baseline of the prefixes averages over: an hour on a busy node.
    pub const BASELINE_CAPTURE_COUNT: f64 = 120.0;
}

pub mod roles {
    /// Existence checks need this share of reads that stay absent,
    pub const MIN_ABSENT_SHARE: f64 = 0.7;
    /// and must have been seen in this many captures and this share of all captures,
    pub const MIN_CAPTURE_COUNT: f64 = 2.5;
    pub const MIN_CAPTURE_SHARE: f64 = 0.5;
    /// or in this many captures, which span five minutes. A short probe of a key shape does not qualify.
    pub const SUSTAINED_CAPTURE_COUNT: f64 = 10.0;
    /// An operation defines a role when it is this share of the prefix's writes or reads,
    pub const MIN_DOMINANT_SHARE: f64 = 0.7;
    /// and accompanies at least this share of the operations that it explains.
    pub const MIN_ACCOMPANYING_SHARE: f64 = 0.2;
    /// Reads followed by a write that cannot have been misses, as a share of a session prefix's reads.
    pub const MIN_OVERWRITE_SHARE: f64 = 0.3;
    /// A cache-aside prefix discards its hits when this share of at least that many captured reads is overwritten.
    pub const MIN_REWRITTEN_SHARE: f64 = 0.5;
    pub const MIN_REWRITTEN_READS: f64 = 10.0;
}

pub mod classification {
    /// Standard deviations for the confidence bounds on captured shares.
    pub const CONFIDENCE_DEVIATIONS: f64 = 2.0;
    /// Misses cluster by page view. At most this many captured misses count as one independent observation.
    pub const MAX_CLUSTER_SIZE: f64 = 6.0;
    /// Pseudo-counts that make a baseline with few captured misses resemble the current.
    pub const PRIOR_MISS_COUNT: f64 = 2.0;
    /// A share of keys unfilled at the refill latency below this may be the latency's own tail.
    pub const MIN_UNFILLED_SHARE: f64 = 0.5;
    /// A prefix normally hits if this share of its reads does.
    pub const MIN_HIT_SHARE: f64 = 0.3;
    /// Fewer captured reads in the baseline are insufficient for a prefix.
    pub const MIN_BASELINE_READS: f64 = 8.0;
    /// A cause explains an excess when it accounts for this share of it.
    pub const DOMINANT_SHARE: f64 = 0.7;
    /// A smaller share of the excess is not listed as a cause of its own.
    pub const MIN_RESIDUAL_SHARE: f64 = 0.3;
    /// Evictions explain a prefix's extra misses up to this multiple of its usual hits.
    pub const MAX_TRAFFIC_GROWTH: f64 = 1.25;
    /// A cause under this share of a harmless excess is inconclusive: one captured batch read can produce as much.
    pub const MIN_SHARE_OF_HARMLESS: f64 = 0.45;
    /// A cause with less than this share of the excess, over this many captured misses, is ruled out.
    pub const MAX_EXCLUDED_SHARE: f64 = 0.1;
    pub const MIN_EXCLUDING_MISSES: f64 = 20.0;
    /// Misses replace hits, and do not add reads, when the hits fall by this share of them.
    pub const MIN_LOST_HIT_SHARE: f64 = 0.3;
    /// A prefix's hits count as unchanged from this share of the usual.
    pub const UNCHANGED_SHARE: f64 = 0.85;
    /// The shares of the usual rate below which a prefix's hits or reads count as reduced, and as stopped.
    pub const REDUCED_SHARE: f64 = 0.65;
    pub const STOPPED_SHARE: f64 = 0.25;
    /// A prefix is new if the baseline has less than this share of its current reads.
    pub const MAX_NEW_PREFIX_SHARE: f64 = 0.03;
    /// Seconds for which unexplained misses must last before they are listed, so that specific causes are identified
    /// first.
    pub const MIN_UNEXPLAINED_SECONDS: f64 = 1.6;
    /// Without captures, seconds without fills before a penetration is listed, and the same when hits fell as well.
    pub const MIN_UNFILLED_SECONDS: f64 = 0.9;
    pub const MIN_UNFILLED_SECONDS_WITH_LOST_HITS: f64 = 3.0;
    /// Fewer duplicate reads of a rebuilt hot key are the ordinary cost of an expiry.
    pub const MIN_STAMPEDE_MISSES: f64 = 10.0;
}

pub mod losses {
    /// Expiry and eviction are a loss from this many usual fluctuations up.
    pub const MIN_MULTIPLE: f64 = 4.0;
    /// A smaller number of keys, or for deletions a smaller share of all keys, is not a loss.
    pub const MIN_KEYS: f64 = 30.0;
    pub const MIN_DELETED_SHARE: f64 = 0.02;
    /// Lost keys per extra miss that a loss needs, since one lost key can miss several times before its refill.
    pub const MIN_KEYS_PER_MISS: f64 = 0.3;
    /// Misses of keys that stay absent are counted over the duration of a loss plus this many seconds, so that a key
    /// of an instantaneous loss explains about one miss a second.
    pub const UNFILLED_MARGIN_SECONDS: f64 = 3.0;
    /// Evictions per refill, in a full cache, that are the effect of misses and not their cause.
    pub const EVICTIONS_PER_MISS: f64 = 1.5;
    /// Intervals up to this many seconds apart belong to one loss.
    pub const MAX_GAP_SECONDS: f64 = 5.0;
    /// Time constant, in seconds, with which the size of a continuing loss decays, so that noise does not accumulate.
    pub const DECAY_SECONDS: f64 = 120.0;
    /// Misses that start within this many seconds of a loss coincide with it.
    pub const COINCIDENCE_SECONDS: f64 = 15.0;
    /// Misses that start more than this many seconds after a loss are not attributed to it.
    pub const MAX_AGE_SECONDS: f64 = 900.0;
    /// Margin on the keys that slot migration removes, since slots differ in size.
    pub const MIGRATION_MARGIN: f64 = 1.5;
}

pub mod paging {
    /// Seconds for which a cause must last by default. A restart or a pause is over sooner, and a page follows in 15 s.
    pub const DEFAULT_DURATION_SECONDS: f64 = 8.0;
    /// Findings up to this many seconds apart are continuous.
    pub const MAX_GAP_SECONDS: f64 = 2.5;
    /// Seconds that a timer loses per second of a gap, so that an intermittent cause still accumulates.
    pub const LEAK_RATE: f64 = 0.25;

    /// Unexplained misses page once they add up to the harm floor times this many durations (6,000 reads by default,
    /// twice what a report or a healthy burst adds), and to the usual misses of this many durations (a minute).
    pub const BUDGET_HARM_DURATIONS: f64 = 37.5;
    pub const BUDGET_USUAL_DURATIONS: f64 = 7.5;
    /// However large or small they are, they page after this many durations at least, and at most: 12 and 120 s.
    pub const MIN_SURGE_DURATIONS: f64 = 1.5;
    pub const MAX_SURGE_DURATIONS: f64 = 15.0;
    /// They must also be this share of the usual misses, since traffic moves between popular and rare rows.
    pub const MIN_SURGE_SHARE: f64 = 0.5;

    /// A cause is listed from this share of the harm floor.
    pub const LISTED_HARM_SHARE: f64 = 0.5;
    /// A halved hit ratio pages from this share of the harm floor, if the usual hit ratio is at least that.
    pub const HALVED_HARM_SHARE: f64 = 0.25;
    pub const MIN_HALVED_HIT_RATIO: f64 = 0.2;
    /// A cause is critical from this share of the reads and this multiple of the harm floor.
    pub const CRITICAL_READ_SHARE: f64 = 0.25;
    pub const CRITICAL_HARM_FACTOR: f64 = 2.0;
}

pub mod fills {
    /// The time constant, in seconds, of the usual number of created keys per hit.
    pub const USUAL_FILL_SECONDS: f64 = 120.0;
    /// Fills have stopped below this share of the expected number.
    pub const STOPPED_FILL_SHARE: f64 = 0.1;
    /// That number must be this many fills, and that many of the clusters in which misses come.
    pub const MIN_EXPECTED_FILLS: f64 = 20.0;
    pub const MIN_EXPECTED_CLUSTERS: f64 = 6.0;
    /// Only the latest fills count, up to this multiple of that minimum, so that resumed fills are recognised promptly.
    pub const RETAINED_DEFICIT_FACTOR: f64 = 2.5;
    /// Reads are added, and not normal traffic variation, from this multiple of their usual fluctuation.
    pub const MIN_ADDED_READ_MULTIPLE: f64 = 3.0;
    /// Expiry that continues for this many seconds is no single mass expiry.
    pub const MIN_GRADUAL_EXPIRY_SECONDS: f64 = 6.0;
    /// Events less than this many seconds apart have no known order.
    pub const MIN_PRECEDENCE_SECONDS: f64 = 2.0;
    /// The number of captured TTLs that a mean needs.
    pub const MIN_TTL_COUNT: f64 = 3.0;
    /// A TTL is too short if it is shorter than the usual one by this factor, and at most that many seconds.
    pub const MIN_TTL_FACTOR: f64 = 20.0;
    pub const MAX_SHORT_TTL: f64 = 10.0;
    /// Where no usual TTL is known, one of at most this many seconds is too short.
    pub const MAX_ABSOLUTE_SHORT_TTL: f64 = 0.9;
    /// Refused writes are failed fills from this share of the harm floor, and that share of the misses.
    pub const MIN_REFUSED_HARM_SHARE: f64 = 0.25;
    pub const MIN_REFUSED_MISS_SHARE: f64 = 0.3;
}

pub mod read_loss {
    /// The steady rate is this quantile of the mean rates in buckets of that many seconds: of 20 s to an hour.
    pub const STEADY_QUANTILE: f64 = 0.2;
    pub const BUCKET_SECONDS: f64 = 9.5;
    pub const MIN_BUCKETS: usize = 2;
    pub const MAX_BUCKETS: usize = 360;
    /// The loss of fewer reads per second harms no database.
    pub const MIN_STEADY_RATE: f64 = 20.0;
    /// Reads have stopped below this share of the steady rate, and have resumed from that one.
    pub const STOPPED_SHARE: f64 = 0.1;
    pub const RESUMED_SHARE: f64 = 0.3;
    /// A pause is a loss from this many seconds, and from this multiple of the longest normal pause.
    pub const MIN_PAUSE_SECONDS: f64 = 1.9;
    pub const PAUSE_FACTOR: f64 = 3.0;
    /// The longest normal pause is at most this many seconds, and decays with that time constant.
    pub const MAX_LEARNED_PAUSE_SECONDS: f64 = 20.0;
    pub const PAUSE_DECAY_SECONDS: f64 = 3600.0;
    /// A trigger applies to a pause that starts up to this many seconds after it, or that many before it.
    pub const TRIGGER_TTL_SECONDS: f64 = 30.0;
    pub const MAX_TRIGGER_DELAY_SECONDS: f64 = 10.0;
    /// A polled lock is a trigger if it has this many times its usual operations per capture.
    pub const MIN_LOCK_GROWTH: f64 = 3.0;
    /// Seconds for which a capture shows that a lock is polled.
    pub const POLLED_LOCK_TTL_SECONDS: f64 = 10.0;
    /// The reads have moved to other nodes, and are not lost, if the cache's total fell by less than this share of them.
    pub const MIN_CACHE_LOSS_SHARE: f64 = 0.5;
}

pub mod recurrence {
    use crate::measure::RecurrenceRule;

    /// Outages, and losses of most keys, page at the third in 15 minutes, however short each is.
    pub const OUTAGES: RecurrenceRule = RecurrenceRule { min_count: 3, window_seconds: 900.0 };
    /// Stalls of any length page at the fourth in 5 minutes, if they add up to that many seconds.
    pub const STALLS: RecurrenceRule = RecurrenceRule { min_count: 4, window_seconds: 300.0 };
    pub const MIN_TOTAL_STALL_SECONDS: f64 = 1.5;
    /// A rolling restart syncs each replica once, so full syncs must also exceed the replicas by that many.
    pub const FULL_SYNCS: RecurrenceRule = RecurrenceRule { min_count: 3, window_seconds: 900.0 };
    pub const MIN_EXTRA_FULL_SYNCS: f64 = 3.0;
    /// A hot key with a TTL of 30 s or more cannot expire this often.
    pub const STAMPEDES: RecurrenceRule = RecurrenceRule { min_count: 5, window_seconds: 110.0 };
    /// Observations at most this many seconds apart belong to one event.
    pub const MERGE_SECONDS: f64 = 1.5;
    /// Seconds for which a recurrence is found after each of its events.
    pub const REPORTED_SECONDS: f64 = 2.5;
    /// An extra round-trip time of this many seconds is a stall. One TCP retransmission takes less.
    pub const MIN_STALLED_ROUND_TRIP: f64 = 0.35;
    /// Slow commands are a stall from this many seconds, if the main thread's CPU time shows that share of them.
    pub const MIN_SLOW_COMMAND_SECONDS: f64 = 0.1;
    pub const MIN_CPU_SHARE: f64 = 0.3;
    /// A recurring incident resolves after this multiple of its longest gap, but within that many seconds.
    pub const RECOVERY_GAP_FACTOR: f64 = 1.5;
    pub const MAX_RECOVERY_SECONDS: f64 = 40.0;
}
