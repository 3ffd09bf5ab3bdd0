//! Many threads record into one capture, which ends while they are at it.
//!
//! A seed fixes each thread's choices, but not how the threads interleave. The driver's own races
//! show only on a GPU.

use std::panic::resume_unwind;
use std::sync::{Mutex, mpsc};
use std::thread;

use cuda_core::{
    Buffer, ErrorKind, Event, Graph, GraphPool, MemoryResource, PlainDevice, PlainPinned, Result,
    Stream, Version,
};
use cuda_test_utils::kernels::Kernels;
use fastrand::Rng;
use rstest::rstest;

use crate::overlap::{during, for_each_overlap};
use crate::support::{LEN, Server, filled, sole_value, unless_asleep};

const THREADS: usize = 4;
const CAPTURES: usize = 40;
const STEPS: usize = 24;

/// A capture can have one or the other.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Shape {
    Branches,
    Conditionals,
}

struct Shared<'s> {
    server: &'s Server,
    shape: Shape,
    pool: GraphPool,
    is_set: Buffer<u32>,
    child: Mutex<Graph>,
    /// Not part of any capture.
    outside: Stream,
    /// For any thread to take.
    events: Mutex<Vec<Event>>,
}

impl Shared<'_> {
    /// Returns how much it has added to the words.
    fn step(&self, stream: &mut Stream, words: &mut Buffer<u32>, random: &mut Rng) -> Result<u32> {
        let add_one = |it: &Stream, words: &mut _| self.server.kernels.add_constant(it, words, 1);
        let take_event = || self.events.lock().unwrap().pop();
        let record_on = |it: &Stream| {
            let mut event = take_event().map_or_else(|| Event::timed(it.device()), Ok)?;
            event.record(it).map(|()| self.events.lock().unwrap().push(event))
        };
        match (random.u8(..14), self.shape) {
            (0, _) => return add_one(stream, words).map(|()| 1),
            (1, Shape::Conditionals) => {
                return stream.when(&self.is_set, |body| add_one(body, words)).map(|()| 1);
            }
            (1, Shape::Branches) => *stream = stream.fork()?,
            (2, _) => self.pool.trim().map(drop)?,
            (3..6, _) => stream.record_event().map(|it| self.events.lock().unwrap().push(it))?,
            (6, _) => take_event().map_or(Ok(()), |event| stream.wait_event(&event))?,
            (7, _) => record_on(&self.outside)?,
            (8, _) => drop(take_event()),
            (9, _) => record_on(stream)?,
            (10, _) => stream.embed(&mut self.child.lock().unwrap())?,
            (11, _) => stream.copy(&*words, &mut stream.device().alloc(stream, LEN)?)?,
            (12, _) => self.wait_for_the_device(random)?,
            _ => self.pool.sleep().and_then(|()| self.pool.wake())?,
        }
        Ok(0)
    }

    /// The first three are refused during a capture. The others wait inside the driver.
    fn wait_for_the_device(&self, random: &mut Rng) -> Result<()> {
        let Server { device, rig, .. } = self.server;
        match random.u8(..6) {
            0 => device.synchronize(),
            1 => Ok(device.context().synchronize()?),
            2 if device.driver().version() >= Version::new(12, 5) => {
                Ok(device.context().mark().map(drop)?)
            }
            3 => PlainDevice::new().alloc::<u32>(&self.outside, LEN).map(drop),
            4 => PlainPinned::new().alloc::<u32>(&self.outside, LEN).map(drop),
            _ => Kernels::load_on(rig, device).map(drop),
        }
    }

    /// Returns whether there was a graph to check.
    fn capture_and_replay(&self, seeds: &mut Rng) -> Result<bool> {
        let device = &self.server.device;
        let buffers = (0..THREADS).map(|_| filled(device, &self.outside, LEN, 0));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let (stepped, steps) = mpsc::channel();
        let work = |mut stream, words: &mut _, mut random| {
            (0..STEPS).try_fold(0, |sum, _| {
                let added = self.step(&mut stream, words, &mut random);
                stepped.send(()).unwrap();
                match added {
                    // The capture has ended, or it refuses a sleep, a wait or another capture's event.
                    Err(error) if error.kind() == ErrorKind::Capture => Ok(sum),
                    added => added.map(|added| sum + added),
                }
            })
        };
        let (graph, sums) = thread::scope(|scope| {
            let mut threads = Vec::new();
            let graph = Graph::builder(device).pool(&self.pool).capture(|it| {
                for words in &mut buffers {
                    let (stream, random) = (it.clone(), seeds.fork());
                    threads.push(scope.spawn(move || work(stream, words, random)));
                }
                let mut steps = steps.iter().take(seeds.usize(..THREADS * STEPS / 2));
                steps.try_for_each(|()| it.zeros::<u32>(LEN).map(drop))
            });
            let join =
                |it: thread::ScopedJoinHandle<_>| it.join().unwrap_or_else(|it| resume_unwind(it));
            (graph, threads.into_iter().map(join).collect::<Result<Vec<u32>>>())
        });

        // The pool may sleep as soon as the recording has stopped, before the graph is built.
        let (sums, Some(mut graph)) = (sums?, unless_asleep(graph)?) else { return Ok(false) };
        graph.replay(&self.outside)?;
        for (words, sum) in buffers.iter().zip(sums) {
            assert_eq!(sole_value(&self.outside.download(words)?), sum);
        }
        Ok(true)
    }
}

#[rstest]
fn a_graph_has_just_the_operations_that_succeeded(
    #[values(Shape::Branches, Shape::Conditionals)] shape: Shape,
) -> Result<()> {
    let (server, mut seeds) = (Server::start()?, Rng::with_seed(1));
    if shape == Shape::Conditionals && server.device.driver().version() < Version::new(12, 3) {
        return cuda_test_utils::skip("conditional nodes need CUDA 12.3");
    }
    let ([outside], device) = (server.streams(), &server.device);
    let (pool, is_set) = (GraphPool::builder(device).build()?, filled(device, &outside, 1, 1)?);
    let mut spare = filled(device, &outside, LEN, 0)?;
    let child = Mutex::new(Graph::capture(device, |it| it.fill(&mut spare, 1))?);
    let events = Mutex::default();
    let shared = Shared { server: &server, shape, pool, is_set, child, outside, events };
    let mut checked = 0;
    while checked < CAPTURES {
        checked += usize::from(shared.capture_and_replay(&mut seeds)?);
    }
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Place {
    Capture,
    /// It is then a node, and another event stands in for it.
    CaptureTimed,
    Body,
    /// The driver's capture of a body ends at each conditional node inside it.
    BodyBeforeConditional,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fate {
    Dropped,
    RecordedElsewhere,
    RecordedWithItsHandleOut,
}

/// The driver crashes if those calls overlap.
#[rstest]
fn an_event_is_not_destroyed_or_recorded_while_its_capture_ends(
    #[values(Place::Capture, Place::CaptureTimed, Place::Body, Place::BodyBeforeConditional)]
    place: Place,
    #[values(Fate::Dropped, Fate::RecordedElsewhere, Fate::RecordedWithItsHandleOut)] fate: Fate,
) -> Result<()> {
    const END: &str = "cuStreamEndCapture";
    let server = Server::start()?;
    let ([outside], device) = (server.streams(), &server.device);
    let is_in_body = matches!(place, Place::Body | Place::BodyBeforeConditional);
    if is_in_body && device.driver().version() < Version::new(12, 3) {
        return cuda_test_utils::skip("conditional nodes need CUDA 12.3");
    }
    let (word, (recorded, received)) = (filled(device, &outside, 1, 1)?, mpsc::channel());
    let record = |it: &Stream| {
        let make = if place == Place::CaptureTimed { Event::timed } else { Event::new };
        let mut event = make(device)?;
        event.record(it)?;
        recorded.send(event).unwrap();
        server.rig.calls().clear();
        if place == Place::BodyBeforeConditional { it.when(&word, |_| Ok(())) } else { Ok(()) }
    };
    let earlier_ends = usize::from(place == Place::BodyBeforeConditional);

    let (graph, met_its_fate) = during(
        &server,
        (END, earlier_ends),
        || {
            Graph::capture(
                device,
                |it| if is_in_body { it.when(&word, record) } else { record(it) },
            )
        },
        move || {
            let mut event: Event = received.recv().unwrap();
            let handle = (fate == Fate::RecordedWithItsHandleOut).then(|| event.as_raw());
            if fate != Fate::Dropped {
                event.record(&outside)?;
                event.synchronize()?;
            }
            handle.inspect(|&handle| assert_eq!(event.as_raw(), handle));
            Ok(())
        },
    );

    graph.and(met_its_fate)?;
    let calls = server.rig.calls().names();
    let before_the_end = calls.split(|&call| call == END).take(earlier_ends + 1).flatten();
    let count = |name| before_the_end.clone().filter(|&&call| call == name).count();
    // The rival may make, record and destroy a new event, and record a timed one, which is not linked.
    let (made, timed) = (count("cuEventCreate"), usize::from(place == Place::CaptureTimed));
    assert!(count("cuEventRecord") <= made + timed && count("cuEventDestroy") <= made, "{calls:?}");
    assert!(calls.contains(&"cuEventDestroy"), "{calls:?}");
    Ok(())
}

/// The driver crashes if it does so just as another library ruins the capture.
#[test]
fn the_driver_never_records_an_event_again_while_a_capture_has_it() -> Result<()> {
    let server = Server::start()?;
    let ([outside], device) = (server.streams(), &server.device);
    let (mut words, mut event) = (filled(device, &outside, LEN, 0)?, Event::new(device)?);
    let mut graph = Graph::capture(device, |it| {
        let branch = it.fork()?;
        event.record(it)?;
        server.kernels.add_constant(it, &mut words, 1)?;
        server.rig.calls().clear();
        event.record(it)?;
        branch.wait_event(&event)?;
        event.record(&outside)?;
        event.record(&outside)?;
        let counts =
            ["cuEventCreate", "cuEventRecord", "cuEventDestroy"].map(|it| server.count_of(it));
        assert_eq!(counts, [2, 3, 0]);
        event.synchronize()
    })?;
    graph.replay(&outside)?;
    assert_eq!(sole_value(&outside.download(&words)?), 1);
    Ok(())
}

/// The driver crashes if that wait meets the capture's end.
#[test]
fn a_wait_for_the_context_comes_wholly_before_a_capture_or_is_refused() -> Result<()> {
    let server = Server::start()?;
    let ([stream], device) = (server.streams(), &server.device);
    for_each_overlap(&server, |overlap| {
        let mut words = filled(device, &stream, LEN, 0)?;
        let (waited, graph) = overlap.run(
            || device.context().synchronize(),
            || Graph::capture(device, |it| it.fill(&mut words, 1)),
        );
        if let Err(error) = waited {
            assert_eq!(error.kind(), cuda_driver::ErrorKind::Capture);
            assert_eq!(error.call(), Some("cuCtxSynchronize"));
        }
        graph?.replay(&stream)?;
        assert_eq!(sole_value(&stream.download(&words)?), 1);
        Ok(())
    })
}
