"""Reading views as users and other tools save them: their layout, background, cameras and normal frame."""
