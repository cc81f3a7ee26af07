//! LEB128 integers. Readers consume from the front of a slice and give `None` on malformed bytes.

#[inline]
pub(super) fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline(always)]
pub(super) fn take(bytes: &mut &[u8]) -> Option<u64> {
    match **bytes {
        [low @ ..0x80, ref rest @ ..] => {
            *bytes = rest;
            Some(low.into())
        }
        [low, high @ ..0x80, ref rest @ ..] => {
            *bytes = rest;
            Some(u64::from(low & 0x7f) | u64::from(high) << 7)
        }
        _ => {
            let (value, length) = read_long(bytes)?;
            *bytes = &bytes[length..];
            Some(value)
        }
    }
}

fn read_long(bytes: &[u8]) -> Option<(u64, usize)> {
    let length = 1 + bytes.iter().take(9).position(|&byte| byte < 0x80)?;
    Some((bytes[..length].iter().rfold(0, |value, &byte| value << 7 | u64::from(byte & 0x7f)), length))
}

/// The bytes of the next `count` integers.
#[inline]
pub(super) fn take_raw<'a>(bytes: &mut &'a [u8], mut count: u64) -> Option<&'a [u8]> {
    let mut length = 0;
    // Eight bytes at a time, each of which ends an integer if its high bit is clear.
    while count >= 8
        && let Some(&eight) = bytes[length..].first_chunk()
    {
        let ends = !u64::from_le_bytes(eight) >> 7 & 0x0101_0101_0101_0101;
        count -= ends.wrapping_mul(0x0101_0101_0101_0101) >> 56;
        length += 8;
    }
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
