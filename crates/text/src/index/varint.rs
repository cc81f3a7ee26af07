//! LEB128 integers. Readers consume from the front of a slice and give `None` on malformed bytes.

#[inline]
pub(super) fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub(super) fn take(bytes: &mut &[u8]) -> Option<u64> {
    let first = *bytes.split_off_first()?;
    if first < 0x80 {
        return Some(first.into());
    }
    let mut value = u64::from(first & 0x7f);
    for shift in [7, 14, 21, 28, 35, 42, 49, 56] {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// The bytes of the next `count` integers.
#[inline]
pub(super) fn take_raw<'a>(bytes: &mut &'a [u8], mut count: u64) -> Option<&'a [u8]> {
    let mut length = 0;
    while count > 0 {
        count -= u64::from(*bytes.get(length)? < 0x80);
        length += 1;
    }
    bytes.split_off(..length)
}

/// The values whose gaps are encoded in `bytes`.
#[inline]
pub(super) fn running_sums(mut bytes: &[u8]) -> impl Iterator<Item = u32> {
    let mut sum = 0u32;
    std::iter::from_fn(move || {
        sum = sum.wrapping_add(take(&mut bytes)? as u32);
        Some(sum)
    })
}
