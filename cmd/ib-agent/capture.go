package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// leastSnapLen keeps the link's headers and those of IP.
const leastSnapLen = 96

type captureFlags struct {
	pkey, device, path string
	snapLen            int
	duration           time.Duration
}

func captureCommand(runDir *string) *cobra.Command {
	var f captureFlags
	command := &cobra.Command{
		Use:   "capture --pkey P -w FILE",
		Short: "Record what a partition sends to the fabric and gets from it",
		Long: `Record what a partition sends to the fabric and gets from it, as pcap, until
interrupted. A slow reader misses packets, and never holds up traffic.`,
		Example: `  ib-agent capture --pkey 0x8010 -w storage.pcap --duration 10s
  ib-agent capture --pkey 0x8010 -w - | wireshark -k -i -`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error { return f.capture(command, *runDir) },
	}
	flags := command.Flags()
	flags.StringVar(&f.pkey, "pkey", "", "the partition, such as 0x8010")
	flags.StringVar(&f.device, "device", "", "the card or port, if the partition is in use on several")
	flags.StringVarP(&f.path, "write", "w", "", "the file, which only its owner may read, or - for standard output")
	flags.IntVarP(&f.snapLen, "snaplen", "s", ipoib.MaxSnapLen, "bytes to keep of each packet")
	flags.DurationVar(&f.duration, "duration", 0, "stop after this long")
	cobra.CheckErr(errors.Join(command.MarkFlagRequired("pkey"), command.MarkFlagRequired("write")))
	return command
}

func (f captureFlags) capture(command *cobra.Command, runDir string) error {
	switch {
	case f.snapLen < leastSnapLen || f.snapLen > ipoib.MaxSnapLen:
		return fmt.Errorf("--snaplen %d: write a number from %d to %d", f.snapLen, leastSnapLen, ipoib.MaxSnapLen)
	case f.duration < 0:
		return fmt.Errorf("--duration %v: write a time such as 10s", f.duration)
	case f.path == "-" && isTerminal(unix.Stdout):
		return errors.New("a capture is not text: pipe it to `tshark -r -`, or name a file with -w")
	}
	key, name, err := f.choose(runDir)
	if err != nil {
		return err
	}
	ctx, stop := untilInterrupted(command.Context())
	defer stop()
	if f.duration > 0 {
		ctx, stop = context.WithTimeout(ctx, f.duration)
		defer stop()
	}
	out := &captureFile{path: f.path, opened: func() { command.PrintErrln("Capturing", name) }}
	missed, err := agent.Capture(ctx, runDir, key, f.snapLen, out)
	if out.file != nil {
		err = errors.Join(err, out.file.Close())
	}
	if missed > 0 {
		command.PrintErrf("%d packets are not in the capture: use a smaller --snaplen or a faster disk\n", missed)
	}
	return err
}

func (f captureFlags) choose(runDir string) (key partition.Key, name string, _ error) {
	pkey, err := ib.ParsePKey(f.pkey)
	if err != nil {
		return key, "", fmt.Errorf("--pkey: %w", err)
	}
	report, err := agent.FetchReport(runDir)
	if err != nil {
		return key, "", err
	}
	var all, fitting []string
	for _, p := range report.Partitions {
		all = append(all, report.Name(p.Key))
		card, _, _ := strings.Cut(p.Port, ":")
		if p.PKey.SamePartition(pkey) && (f.device == "" || f.device == p.Port || f.device == card) {
			key, fitting = p.Key, append(fitting, report.Name(p.Key))
		}
	}
	switch len(fitting) {
	case 0:
		return key, "", fmt.Errorf("partition %s has no pod here: those in use are %v", pkey.Full(), all)
	case 1:
		return key, fitting[0], nil
	}
	return key, "", fmt.Errorf("the partition is in use as %v: choose a port with --device", fitting)
}

// A captureFile is opened by the first write, so that a refused capture leaves an
// earlier one as it was.
type captureFile struct {
	path   string
	opened func()
	file   io.WriteCloser
}

func (c *captureFile) Write(p []byte) (int, error) {
	if c.file == nil {
		file, err := createPrivate(c.path)
		if err != nil {
			return 0, err
		}
		c.file = file
		c.opened()
	}
	return c.file.Write(p)
}

// createPrivate replaces a file that exists, which others may own or have open.
func createPrivate(path string) (*os.File, error) {
	if path == "-" {
		return os.Stdout, nil
	}
	switch info, err := os.Lstat(path); {
	case err != nil: // it is missing, or creating it will tell
	case info.Mode().IsRegular():
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	case info.Mode()&(os.ModeNamedPipe|os.ModeCharDevice) != 0:
		return os.OpenFile(path, os.O_WRONLY|unix.O_NOFOLLOW, 0)
	default:
		return nil, fmt.Errorf("%s is a link or a directory: name a file, or - for standard output", path)
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
}
