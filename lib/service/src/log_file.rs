//! A log file that several processes append to, rotated by size.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_host::file::{self, FileError};
use flate2::write::GzEncoder;

/// When a log file is set aside, and what becomes of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rotation {
    /// The size past which the file is set aside.
    pub max_bytes: u64,
    /// How long old files are kept, or zero for no limit.
    pub max_age: Duration,
    /// How many old files are kept, or zero for no limit.
    pub max_backups: usize,
    /// Whether old files are compressed with gzip.
    pub compress: bool,
}

pub(crate) struct LogFile {
    path: PathBuf,
    file: File,
    rotation: Option<Rotation>,
}

impl LogFile {
    pub(crate) fn open(path: &Path, rotation: Option<Rotation>) -> Result<Self, FileError> {
        if let Some(dir) = path.parent() {
            file::create_private_dir(dir)?;
        }
        let file = open_for_append(path).map_err(FileError::during("open the log file", path))?;
        Ok(Self { path: path.to_owned(), file, rotation })
    }

    pub(crate) fn append(&mut self, line: &[u8]) -> io::Result<()> {
        let rotated = match self.rotation {
            Some(rotation) if self.file.metadata()?.len() >= rotation.max_bytes => self.rotate(rotation),
            _ => Ok(()),
        };
        self.file.write_all(line).and(rotated)
    }

    fn rotate(&mut self, rotation: Rotation) -> io::Result<()> {
        // The lock elects one of the processes that find the file full. The others find that it has moved.
        self.file.lock()?;
        let full = self.file.metadata()?.ino();
        let ours = fs::metadata(&self.path).is_ok_and(|named| named.ino() == full);
        let (prefix, suffix) = self.backup_affixes();
        let stamp = jiff::Timestamp::now().strftime("%Y-%m-%dT%H-%M-%S%.9f");
        let backup = self.path.with_file_name(format!("{prefix}{stamp}{suffix}"));
        let moved = if ours { fs::rename(&self.path, &backup) } else { Ok(()) };
        self.file.unlock()?;
        moved?;
        self.file = open_for_append(&self.path)?;
        if ours && rotation.compress {
            let mut packed =
                GzEncoder::new(File::create(backup.with_added_extension("gz"))?, flate2::Compression::fast());
            io::copy(&mut File::open(&backup)?, &mut packed)?;
            packed.finish()?;
            fs::remove_file(&backup)?;
        }
        self.prune(rotation)
    }

    /// `multus.log` is set aside as `multus-TIME.log`.
    fn backup_affixes(&self) -> (String, String) {
        let stem = self.path.file_stem().unwrap_or_default().to_string_lossy();
        (format!("{stem}-"), self.path.extension().map(|end| format!(".{}", end.display())).unwrap_or_default())
    }

    fn prune(&self, rotation: Rotation) -> io::Result<()> {
        let (prefix, suffix) = self.backup_affixes();
        let is_backup = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let stamp = name.trim_end_matches(".gz").strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(&suffix));
            stamp.is_some_and(|stamp| jiff::civil::DateTime::strptime("%Y-%m-%dT%H-%M-%S%.f", stamp).is_ok())
        };
        let neighbours = file::list(self.path.parent().unwrap_or(Path::new("."))).map_err(io::Error::other)?;
        for (newer, backup) in neighbours.into_iter().filter(is_backup).rev().enumerate() {
            let age = fs::metadata(&backup)?.modified()?.elapsed().unwrap_or_default();
            let too_many = rotation.max_backups != 0 && newer >= rotation.max_backups;
            if too_many || (!rotation.max_age.is_zero() && age > rotation.max_age) {
                fs::remove_file(backup)?;
            }
        }
        Ok(())
    }
}

fn open_for_append(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o644).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_writers_rotate_once_each_time_and_only_their_own_backups_are_pruned() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("multus.log");
        fs::write(dir.path().join("multus-shim.log"), "another log").unwrap();
        let rotation = Rotation { max_bytes: 4, max_age: Duration::ZERO, max_backups: 2, compress: true };
        let mut writers = [(); 2].map(|()| LogFile::open(&path, Some(rotation)).unwrap());
        for (index, line) in ["a\n", "b\n", "c\n", "d\n", "e\n", "f\n", "g\n"].into_iter().enumerate() {
            writers[index % 2].append(line.as_bytes()).unwrap();
        }
        let text = |path: &PathBuf| match path.extension().unwrap().to_str() {
            Some("gz") => io::read_to_string(flate2::read::GzDecoder::new(File::open(path).unwrap())).unwrap(),
            _ => fs::read_to_string(path).unwrap(),
        };
        let contents: Vec<_> = file::list(dir.path()).unwrap().iter().map(text).collect();
        assert_eq!(contents, ["c\nd\n", "e\nf\n", "another log", "g\n"]);
    }
}
