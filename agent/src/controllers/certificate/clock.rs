//! Waiting for a time of day. The runtime's timers know nothing of a clock that is set, or of a suspended machine.

use std::{os::fd::OwnedFd, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use nix::sys::{
    time::TimeSpec,
    timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
};
use tokio::io::{Interest, unix::AsyncFd};

const POLL_WITHOUT_TIMER: Duration = Duration::from_secs(60);

pub trait Clock {
    fn now(&self) -> Timestamp;

    /// Returns at `time`, or earlier if the clock is set.
    async fn wait(&self, time: Timestamp);
}

pub struct WallClock;

impl Clock for WallClock {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    async fn wait(&self, time: Timestamp) {
        if let Err(error) = ring_at(time).await {
            tracing::debug!("Cannot wait on the wall clock: {error:#}");
            tokio::time::sleep(POLL_WITHOUT_TIMER).await;
        }
    }
}

async fn ring_at(time: Timestamp) -> Result<()> {
    let timer = TimerFd::new(ClockId::CLOCK_REALTIME, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
    // Rounded up, and never zero, which would disarm the timer.
    let at = Expiration::OneShot(TimeSpec::new(time.as_second().max(0) + 1, 0));
    timer.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET)?;
    #[allow(unsafe_code, reason = "tokio has no safe way to wait for a descriptor")]
    // SAFETY: the descriptor is owned, and is never replaced inside the `AsyncFd`.
    let timer = unsafe { AsyncFd::register_with_interest(OwnedFd::from(timer), Interest::READABLE) }?;
    timer.readable().await?.retain_ready();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_timer_rings_for_the_past_and_the_near_future_but_not_early() {
        for time in [Timestamp::MIN, Timestamp::now() + Duration::from_millis(300)] {
            tokio::time::timeout(Duration::from_secs(60), ring_at(time)).await.unwrap().unwrap();
            assert!(Timestamp::now() >= time);
        }
        assert!(tokio::time::timeout(Duration::from_millis(50), ring_at(Timestamp::MAX)).await.is_err());
    }
}
