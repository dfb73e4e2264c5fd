//! The product from outside: real peers on loopback or in network namespaces, and real jobs.

mod autonomy;
mod discovery;
mod doors;
mod environment;
mod federation;
mod files;
mod grid5000;
mod interfaces;
mod jobs;
mod knowledge;
mod laptop;
mod limits;
mod money;
mod namespaces;
mod owner;
mod sandbox;
mod scripts;
mod slurm;
mod support;
mod text;
mod traces;
mod wide;
mod workflows;
