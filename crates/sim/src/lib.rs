//! Simulations that run the peer's own discovery and scheduler. Only the world around them is replaced,
//! and a run is fixed by its seed.

pub mod cluster;
mod easy;
pub mod faults;
pub mod fleet;
pub mod market;
pub mod network;
pub mod page;
pub mod sites;
pub mod trace;
mod wire;
pub mod world;
