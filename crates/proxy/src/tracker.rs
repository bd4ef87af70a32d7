//! Counting what is under way, such as a listener's connections, and waiting until nothing is.

use tokio_util::task::TaskTracker;
pub(crate) use tokio_util::task::task_tracker::TaskTrackerToken as Tracked;

/// Its clones share one count.
#[derive(Clone)]
pub(crate) struct Tracker(TaskTracker);

impl Tracker {
    /// Counts one more until the result is dropped.
    pub(crate) fn track(&self) -> Tracked {
        self.0.token()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) async fn emptied(&self) {
        self.0.wait().await;
    }
}

impl Default for Tracker {
    fn default() -> Self {
        let tracker = TaskTracker::new();
        // Closing it refuses nothing. It only lets `wait` end.
        tracker.close();
        Self(tracker)
    }
}
