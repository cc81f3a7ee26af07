//! Lets the compiler use the processor's wider instructions in a loop, though the binary must also run without them.
//!
//! Invariant: the result is the same either way. Rust neither fuses nor reorders float operations.

/// Runs `work`, compiled for AVX2 if this processor has it. That reaches only what is inlined, so mark the closure and what
/// it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[allow(unsafe_code)]
        // SAFETY: the processor has these instructions.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// With the instructions for bits that came with it.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn has_avx2() -> bool {
    use std::arch::is_x86_feature_detected as has;
    has!("avx2") & has!("bmi1") & has!("bmi2") & has!("popcnt")
}
