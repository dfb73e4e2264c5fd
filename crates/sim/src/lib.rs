//! Simulations that run the peer's own discovery and scheduler. Only the world around them is replaced,
//! and a run is fixed by its seed.

pub mod cluster;
pub mod faults;
pub mod fleet;
pub mod network;
pub mod sites;
pub mod trace;
pub mod world;
