from capt_ray.cli import main

raise SystemExit(main())
