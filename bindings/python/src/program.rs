//! Runs a graph on numpy arrays, in their own memory.

use std::collections::HashMap;
use std::sync::Mutex;

use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tensorkiln::ir::{DType, Port};
use tensorkiln::{Context, Executable, Lengths};

use crate::{error, lock};

/// A compiled graph, with its own state. Call it with an array for each input, by position or by
/// name. It gives an array, or a tuple of them if the graph has several outputs.
#[pyclass(frozen, module = "tensorkiln")]
pub struct Program {
    executable: Executable,
    context: Mutex<Context>,
    inputs: Vec<Py<PyArrayDescr>>,
    outputs: Vec<Py<PyArrayDescr>>,
    /// `numpy.empty`.
    empty: Py<PyAny>,
}

impl Program {
    pub fn new(py: Python<'_>, executable: &Executable) -> PyResult<Self> {
        let dtypes = |ports: &[Port]| -> PyResult<Vec<_>> {
            let names = ports.iter().map(|port| match port.ty.dtype {
                DType::I32 => "int32",
                DType::F16 => "float16",
                // numpy has no such type, so it gets the bits.
                DType::BF16 => "uint16",
                _ => "float32",
            });
            names
                .map(|name| Ok(PyArrayDescr::new(py, name)?.unbind()))
                .collect()
        };
        Ok(Program {
            executable: executable.clone(),
            context: Mutex::new(py.detach(|| executable.context()).map_err(error)?),
            inputs: dtypes(&executable.plan().inputs)?,
            outputs: dtypes(&executable.plan().outputs)?,
            empty: py.import("numpy")?.getattr("empty")?.unbind(),
        })
    }

    /// The array for an input: `given` itself if it has the right type and order.
    fn array<'py>(
        &self,
        index: usize,
        given: Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyUntypedArray>> {
        let (py, port) = (given.py(), &self.executable.plan().inputs[index]);
        match given.cast::<PyUntypedArray>() {
            Ok(array)
                if array.is_c_contiguous()
                    && array.dtype().is_equiv_to(self.inputs[index].bind(py)) =>
            {
                Ok(array.clone())
            }
            _ => {
                let arguments = (given, port.ty.dtype.to_string(), &port.name);
                Ok(py
                    .import("tensorkiln.graph")?
                    .call_method1("encode", arguments)?
                    .cast_into()?)
            }
        }
    }
}

/// The memory of an array in row-major order.
fn memory(array: &Bound<'_, PyUntypedArray>) -> *mut [u8] {
    // SAFETY: the object is an array. numpy gives even an empty one an address.
    let data = unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data };
    std::ptr::slice_from_raw_parts_mut(data.cast(), array.len() * array.dtype().itemsize())
}

#[pymethods]
impl Program {
    #[pyo3(signature = (*positional, **named))]
    fn __call__<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, plan) = (positional.py(), self.executable.plan());
        let wrong = || PyTypeError::new_err(format!("the inputs are {:?}", self.inputs()));
        if positional.len() + named.map_or(0, |named| named.len()) != plan.inputs.len() {
            return Err(wrong());
        }
        let (mut lengths, mut inputs) = (Lengths::new(&plan.symbols), Vec::new());
        let mut positional = positional.iter();
        for (index, Port { name, ty, .. }) in plan.inputs.iter().enumerate() {
            let given = positional.next().or_else(|| named?.get_item(name).ok()?);
            let array = self.array(index, given.ok_or_else(wrong)?)?;
            lengths.bind(name, ty, array.shape()).map_err(error)?;
            inputs.push(array);
        }
        let lengths = lengths.finish();
        let mut outputs: Vec<Bound<'py, PyUntypedArray>> = Vec::new();
        for (port, dtype) in plan.outputs.iter().zip(&self.outputs) {
            let shape = PyTuple::new(py, port.ty.shape.iter().map(|dim| dim.length(&lengths)))?;
            outputs.push(self.empty.bind(py).call1((shape, dtype))?.cast_into()?);
        }
        // SAFETY: the arrays outlive the run, and nobody else has the outputs yet. As anywhere in
        // numpy, other threads must not write the inputs meanwhile.
        let (read, mut written): (Vec<&[u8]>, Vec<&mut [u8]>) = unsafe {
            let read = inputs.iter().map(|array| &*memory(array)).collect();
            (
                read,
                outputs.iter().map(|array| &mut *memory(array)).collect(),
            )
        };
        py.detach(|| lock(&self.context).run_with(&lengths, &read, &mut written))
            .map_err(error)?;
        match &outputs[..] {
            [only] => Ok(only.clone().into_any()),
            _ => Ok(PyTuple::new(py, outputs)?.into_any()),
        }
    }

    /// The names of the inputs, in order.
    #[getter]
    fn inputs(&self) -> Vec<&str> {
        self.executable
            .plan()
            .inputs
            .iter()
            .map(|port| &*port.name)
            .collect()
    }

    /// The names of the outputs, in order.
    #[getter]
    fn outputs(&self) -> Vec<&str> {
        self.executable
            .plan()
            .outputs
            .iter()
            .map(|port| &*port.name)
            .collect()
    }

    /// Another program on the same weights, whose states are zero.
    fn fork(&self, py: Python<'_>) -> PyResult<Program> {
        Program::new(py, &self.executable)
    }

    /// The bytes of each state, for `restore` on this program or a fork of it.
    fn state(&self, py: Python<'_>) -> PyResult<HashMap<String, Vec<u8>>> {
        py.detach(|| {
            let (mut context, states) = (lock(&self.context), &self.executable.plan().states);
            let read = |(index, port): (usize, &Port)| {
                Ok((port.name.clone(), context.read_state(index).map_err(error)?))
            };
            states.iter().enumerate().map(read).collect()
        })
    }

    /// Sets the states to what `state` gave.
    fn restore(&self, py: Python<'_>, state: HashMap<String, Vec<u8>>) -> PyResult<()> {
        let written = py.detach(|| {
            let mut context = lock(&self.context);
            let mut states = state.iter();
            states.try_for_each(|(name, bytes)| {
                context.write_state(self.executable.state(name)?, bytes)
            })
        });
        written.map_err(error)
    }

    fn __str__(&self) -> String {
        tensorkiln::listing(self.executable.plan())
    }
}
