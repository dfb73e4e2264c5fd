//! Simulations that run the peer's own discovery code. Only the clock and the network are replaced,
//! and a run is fixed by its seed.

pub mod fleet;
pub mod network;
pub mod world;
