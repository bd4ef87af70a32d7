//! Counting the bytes that the process has allocated and not freed.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

/// A thread adds to the total in steps of this size, so that few allocations touch shared memory.
const STEP_BYTES: usize = 256 << 10;

static TOTAL: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static UNCOUNTED: Uncounted = const { Uncounted(Cell::new(0)) };
}

/// An allocator whose use shows in [`heap_bytes`].
pub struct CountingAllocator<A>(pub A);

struct Uncounted(Cell<isize>);

/// Unlike the resident size, it falls as soon as memory is freed, and takes no system call. It is
/// zero unless the global allocator is a [`CountingAllocator`].
#[inline]
pub fn heap_bytes() -> usize {
    TOTAL.load(Ordering::Relaxed).try_into().unwrap_or(0)
}

#[inline]
fn count(change: isize) {
    let step = UNCOUNTED.try_with(|Uncounted(sum)| {
        sum.set(sum.get() + change);
        if sum.get().unsigned_abs() < STEP_BYTES { 0 } else { sum.take() }
    });
    let step = step.unwrap_or(change);
    if step != 0 {
        TOTAL.fetch_add(step, Ordering::Relaxed);
    }
}

#[inline]
fn counted(block: *mut u8, change: isize) -> *mut u8 {
    if !block.is_null() {
        count(change);
    }
    block
}

impl Drop for Uncounted {
    fn drop(&mut self) {
        TOTAL.fetch_add(self.0.get(), Ordering::Relaxed);
    }
}

// SAFETY: each call goes unchanged to `A`. Counting neither unwinds nor calls this allocator.
unsafe impl<A: GlobalAlloc> GlobalAlloc for CountingAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        counted(unsafe { self.0.alloc(layout) }, layout.size().cast_signed())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        counted(unsafe { self.0.alloc_zeroed(layout) }, layout.size().cast_signed())
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let change = size.cast_signed() - layout.size().cast_signed();
        // SAFETY: the caller's promises are passed on.
        counted(unsafe { self.0.realloc(block, layout, size) }, change)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.dealloc(block, layout) }
    }
}
