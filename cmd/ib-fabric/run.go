package main

import (
	"fmt"
	"os"
	"os/signal"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
)

func newRunCommand(dir *directory) *cobra.Command {
	var partitions, capture string
	command := &cobra.Command{
		Use:   "run",
		Short: "Run the switch and its subnet manager in the foreground",
		Example: `  echo 'storage=0x8010,ipoib: ALL=full;' > partitions.conf
  ib-fabric run --dir /run/ib-fabric --partitions partitions.conf --capture fabric.pcap`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			log := logrus.New()
			log.SetOutput(command.ErrOrStderr())
			return run(log, dir.path, partitions, capture)
		},
	}
	command.Flags().StringVar(&partitions, "partitions", "", "a `FILE` in the syntax of OpenSM's partitions.conf, reread on SIGHUP (default: only 0xffff)")
	command.Flags().StringVar(&capture, "capture", "", "write every datagram and MAD to a pcap `FILE`")
	return command
}

func run(log *logrus.Logger, dir, partitionsPath, capturePath string) (err error) {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGHUP, unix.SIGINT, unix.SIGTERM)
	defer signal.Stop(signals)

	config := fabric.Config{Dir: dir, Log: log}
	if config.Partitions, err = readPartitions(partitionsPath); err != nil {
		return err
	}
	if capturePath != "" {
		file := &captureFile{path: capturePath}
		defer file.Close()
		config.Capture = file
	}
	s, err := fabric.Start(config)
	if err != nil {
		return err
	}
	log.WithField("dir", dir).Info("Switch running")
	for <-signals == unix.SIGHUP {
		partitions, err := readPartitions(partitionsPath)
		if err != nil {
			log.WithError(err).Error("Keeping the old partitions")
			continue
		}
		s.SetPartitions(partitions)
		log.Info("Partitions reread")
	}
	return s.Close()
}

func readPartitions(path string) (*sm.Partitions, error) {
	if path == "" {
		return sm.DefaultPartitions(), nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the partitions: %w", err)
	}
	defer file.Close()
	partitions, err := sm.ParsePartitions(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return partitions, nil
}

// A captureFile is opened at the first write, so that a switch which is refused
// does not wipe the capture of the one that runs.
type captureFile struct {
	path string
	*os.File
}

func (c *captureFile) Write(b []byte) (_ int, err error) {
	if c.File == nil {
		if c.File, err = os.OpenFile(c.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err != nil {
			return 0, err
		}
	}
	return c.File.Write(b)
}
