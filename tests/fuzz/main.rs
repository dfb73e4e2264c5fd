//! Feeds damaged copies of good input to every parser and decoder, and to what uses their results.
//!
//! `GRIDLORE_FUZZ=N` runs N times as many rounds, from other seeds.

mod files;
mod messages;
mod peer;
mod words;

use fastrand::Rng;
use std::panic::{AssertUnwindSafe, catch_unwind};

const TEXT: [&str; 36] = [
    "",
    " ",
    "\n",
    "\r",
    "\t",
    ",",
    ";",
    ":",
    "=",
    "-",
    ".",
    "/",
    "\\",
    "\"",
    "'",
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    "%",
    "*",
    "é",
    "İ",
    "😀",
    "\0",
    "0",
    "-1",
    "1e999",
    "NaN",
    "0.0000000001",
    "4294967295",
    "4294967296",
    "18446744073709551615",
    "99999999999999999999999",
];
/// Small numbers, and the largest of each width as the codec writes them.
const BINARY: [&[u8]; 9] = [
    &[],
    &[0],
    &[1],
    &[2],
    &[200],
    &[251, 255, 255],
    &[252, 255, 255, 255, 255],
    &[253, 255, 255, 255, 255, 255, 255, 255, 127],
    &[253, 255, 255, 255, 255, 255, 255, 255, 255],
];

fn effort() -> usize {
    std::env::var("GRIDLORE_FUZZ").map_or(1, |times| times.parse().unwrap())
}

fn random() -> Rng {
    Rng::with_seed(effort() as u64)
}

/// Drops, repeats or replaces a few words or bytes.
fn damaged(random: &mut Rng, good: &[u8]) -> Vec<u8> {
    let is_text = str::from_utf8(good).is_ok_and(|text| !text.contains('\0'));
    let is_one = |a: &u8, b: &u8| {
        let both = |is: fn(&u8) -> bool| is(a) && is(b);
        is_text && (both(u8::is_ascii_digit) || both(u8::is_ascii_alphabetic) || *b >> 6 == 2)
    };
    let mut pieces = Vec::from_iter(good.chunk_by(is_one));
    for _ in 0..random.usize(1..4) {
        let [at, from] = [(); 2].map(|()| random.usize(..pieces.len()));
        let [odd, number] = [0, 27].map(|first| TEXT[random.usize(first..TEXT.len())].as_bytes());
        match random.u8(..6) {
            0 => pieces[at] = pieces[from],
            1 => drop(pieces.splice(
                at..at,
                Vec::from_iter(pieces[from..].iter().copied().take(random.usize(..12))),
            )),
            _ if !is_text => pieces[at] = BINARY[random.usize(..BINARY.len())],
            2 => pieces.insert(at, odd),
            3 => pieces[at] = odd,
            _ => {
                let is_number = |piece: &&mut &[u8]| piece.first().is_some_and(u8::is_ascii_digit);
                pieces[at..].iter_mut().filter(is_number).take(1).for_each(|piece| *piece = number);
            }
        }
    }
    pieces.concat()
}

/// `read` says whether it took the input. It must take each good one, and some that are damaged.
#[track_caller]
fn fuzz(rounds: usize, good: &[impl AsRef<[u8]>], mut read: impl FnMut(&[u8]) -> bool) {
    for good in good.iter().map(AsRef::as_ref) {
        assert!(read(good), "refused: {}", good.escape_ascii());
    }
    let (random, mut taken, mut fatal) = (&mut random(), 0, Vec::new());
    for good in good.iter().cycle().take(rounds * effort()) {
        let input = damaged(random, good.as_ref());
        match catch_unwind(AssertUnwindSafe(|| read(&input))) {
            Ok(is_taken) => taken += usize::from(is_taken),
            Err(_) => fatal.push(input),
        }
    }
    let shortest = fatal.iter().min_by_key(|input| input.len());
    assert!(
        shortest.is_none(),
        "{} panics, as for {}",
        fatal.len(),
        shortest.unwrap().escape_ascii()
    );
    assert!(taken > 0);
}

#[track_caller]
fn fuzz_text(rounds: usize, good: &[&str], mut read: impl FnMut(&str) -> bool) {
    fuzz(rounds, good, |bytes| read(&String::from_utf8_lossy(bytes)));
}
