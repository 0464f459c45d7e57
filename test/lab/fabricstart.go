package lab

import "os/exec"

// Start starts the fabric again, as it was, after Stop or Kill.
func (f *Fabric) Start() error {
	process, err := f.lab.Start(f.name, exec.Command(f.cmd.Path, f.cmd.Args[1:]...))
	if err != nil {
		return err
	}
	f.Process = process
	// A killed switch leaves its socket behind, so only an answer shows that one runs.
	return f.Await(func() error {
		_, err := Output(f.Command("status"))
		return err
	})
}
