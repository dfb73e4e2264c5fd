//! The product from outside: real peers on loopback or in network namespaces, and real jobs.

mod discovery;
mod federation;
mod grid5000;
mod jobs;
mod knowledge;
mod namespaces;
mod sandbox;
mod support;
mod traces;
mod wide;
